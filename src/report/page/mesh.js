// One argument's tiles, and the mesh with each device in the colour of the tile that it holds.

const TILES_HEIGHT = 110;
const [TALLEST_MESH, LARGEST_CELL] = [380, 64];

const deviceCount = data.axes.reduce((product, [, size]) => product * size, 1);
const withStrides = (list) =>
  list.map((axis, at) => ({ ...axis, stride: list.slice(at + 1).reduce((product, { size }) => product * size, 1) }));
const digit = (position, stride, size) => Math.floor(position / stride) % size;
const axes = withStrides(data.axes.map(([name, size]) => ({ name, size })));
// In a large mesh a short inner axis would be stripes too fine to see, so there the shortest axes are drawn outermost.
const drawnAxes = withStrides(
  axes.map((axis) => ({ ...axis, step: axis.stride })).sort((a, b) => (deviceCount > 256 ? a.size - b.size : 0)),
);
const positionOf = (cell) => drawnAxes.reduce((sum, { stride, size, step }) => sum + digit(cell, stride, size) * step, 0);
const deviceId = (position) => data.device_ids[position] ?? position;

// The devices in a row of the picture: for about twice as many columns as rows, and with whole axes if that comes near.
const meshColumns = (() => {
  const ideal = Math.sqrt(2 * deviceCount);
  let best = { columns: Math.min(deviceCount, Math.ceil(ideal)), cost: 1.5 };
  for (const { stride, size } of drawnAxes) {
    for (let part = 1; part <= size; part++) {
      const isOneRow = stride * part === deviceCount;
      const cost = Math.abs(Math.log((stride * part) / ideal)) + (part === size && !isOneRow ? 0 : 0.75);
      if (size % part === 0 && cost < best.cost) best = { columns: stride * part, cost };
    }
  }
  return best.columns;
})();
const meshRows = Math.ceil(deviceCount / meshColumns);

// The ranges of a dimension that a region takes, with neighbours joined.
function cutRanges(cuts, dimension) {
  const ranges = [];
  for (const [, start, end] of cuts.filter(([own]) => own === dimension)) {
    if (ranges.at(-1)?.[1] >= start) ranges.at(-1)[1] = Math.max(end, ranges.at(-1)[1]);
    else ranges.push([start, end]);
  }
  return ranges.map((range) => range.join(":")).join(" and ");
}

// Numbers an argument's tiles, as a grid. The first way in which it is split runs down, and the others across.
function tiling({ shape, dims, order, holders }) {
  const counts = dims.map(([, digits]) => digits.reduce((product, [, size]) => product * size, 1));
  const parts = [...new Set(holders.map((holder) => String(holder.cuts)))];
  const splits = dims.map(([names], at) => ({ count: counts[at], text: `dimension ${at} in ${counts[at]} over ${names}` }));
  const ways = [{ count: parts.length, text: `${parts.length} parts by region` }, ...splits].filter((way) => way.count > 1);
  const count = ways.reduce((product, way) => product * way.count, 1);
  const isByColumn = ways.length === 1 && ways[0] === splits.at(-1);
  const rows = isByColumn ? 1 : (ways[0]?.count ?? 1);

  const standIn = new Map(order.map((holder, position) => [holder, position]));
  const indices = (position) => {
    const own = standIn.get(position) ?? position;
    return dims.map(([, digits]) => digits.reduce((index, [stride, size]) => index * size + digit(own, stride, size), 0));
  };
  const [tileOf, holderOf] = [new Int32Array(deviceCount).fill(-1), []];
  // Where both a device and its host take it, the device shows.
  for (const holder of holders.toSorted((a, b) => b.on_host - a.on_host)) {
    const part = parts.indexOf(String(holder.cuts));
    for (const [start, end] of holder.devices) {
      for (let position = start; position < end; position++) {
        tileOf[position] = indices(position).reduce((tile, index, at) => tile * counts[at] + index, part);
        holderOf[position] = holder;
      }
    }
  }
  const elements = (position) => {
    const ranges = indices(position).map((index, at) => {
      const edge = (index) => Math.min(shape[at], index * Math.ceil(shape[at] / counts[at]));
      return cutRanges(holderOf[position].cuts, at) || `${edge(index)}:${edge(index + 1)}`;
    });
    return `[${ranges.join(", ")}]`;
  };
  return { ways, count, rows, columns: count / rows, tileOf, holderOf, elements };
}

let shown = null;
let litTile = -1;
let meshCells = null;

// The hue follows the first way of splitting, and the lightness the others.
function tileColour(tile) {
  const { rows, columns } = shown;
  const [hues, shades] = rows > 1 ? [rows, columns] : [columns, 1];
  const lightness = shades > 1 ? 0.88 - (0.24 * (tile % shades)) / (shades - 1) : 0.77;
  return `oklch(${lightness} 0.11 ${255 + (320 * Math.floor(tile / shades)) / hues})`;
}

function drawCell(pen, tile, [x, y, width, height], text) {
  const gap = (size) => (size >= 12 ? 2 : size >= 4 ? 0.7 : 0);
  pen.globalAlpha = litTile < 0 || tile === litTile ? 1 : 0.25;
  pen.fillStyle = tile < 0 ? colour("line") : tileColour(tile);
  pen.fillRect(x, y, Math.max(width - gap(width), 1), Math.max(height - gap(height), 1));
  if (height < 15 || width < 6.5 * text.length + 4) return;
  pen.fillStyle = colour(tile < 0 ? "faint" : "on-colour");
  pen.textAlign = "center";
  pen.fillText(text, x + width / 2 - 1, y + height / 2);
}

// Where each of `count` cells starts, in cells. A gap parts the groups of every axis, where they are large enough.
function offsets(count, unit) {
  const groups = drawnAxes.map(({ stride }) => stride / unit).filter((group) => Number.isInteger(group) && group > 1);
  const parted = groups.filter((group) => count / group <= 40);
  const gap = Math.max(0.15, count / 200);
  return Array.from({ length: count }, (_, at) => parted.reduce((sum, group) => sum + gap * Math.floor(at / group), at));
}

const redrawMesh = drawing(() => {
  if (!shown) return;
  const { count, rows, columns, tileOf } = shown;
  let pen = surface($("tiles"), TILES_HEIGHT);
  const [width, height] = [$("tiles").clientWidth / columns, TILES_HEIGHT / rows];
  for (let tile = 0; tile < count; tile++) {
    const holder = count <= 64 ? tileOf.indexOf(tile) : -1;
    const box = [(tile % columns) * width, Math.floor(tile / columns) * height, width, height];
    drawCell(pen, tile, box, holder < 0 ? "" : shown.elements(holder));
  }
  const [xs, ys] = [offsets(meshColumns, 1), offsets(meshRows, meshColumns)];
  const wide = Math.min(LARGEST_CELL, $("mesh").clientWidth / (xs.at(-1) + 1));
  const tall = Math.min(wide, TALLEST_MESH / (ys.at(-1) + 1));
  meshCells = { xs, ys, wide, tall };
  pen = surface($("mesh"), Math.ceil((ys.at(-1) + 1) * tall));
  for (let cell = 0; cell < deviceCount; cell++) {
    const box = [xs[cell % meshColumns] * wide, ys[Math.floor(cell / meshColumns)] * tall, wide, tall];
    drawCell(pen, tileOf[positionOf(cell)], box, String(deviceId(positionOf(cell))));
  }
});

function showArgument(number) {
  const argument = data.arguments[number];
  shown = tiling(argument);
  const ways = shown.ways.map((way) => way.text).join(", ");
  const where = argument.holders.some((holder) => holder.on_host) ? " It is in host memory." : "";
  $("chosen").textContent = argument.name;
  $("tile-caption").textContent = `${argument.ty}: ${ways || "not split"}.${where}`;
  const names = (test) => drawnAxes.filter(test).map(({ name }) => name).join(", ");
  const down = names(({ stride, size }) => stride * size > meshColumns);
  const across = names(({ stride }) => stride < meshColumns);
  const directions = [down && `Down: ${down}.`, across && `Across: ${across}.`].join(" ");
  const idle = shown.tileOf.includes(-1) ? " Grey ones hold none of it." : "";
  $("mesh-caption").textContent = `Each device has the colour of its tile.${idle} ${directions}`;
  redrawMesh();
}

// Lights the tile of the device at `position` and all its copies, and says what it holds.
function pointAtDevice(event, position) {
  const tile = shown.tileOf[position] ?? -1;
  if (tile !== litTile) (litTile = tile), redrawMesh();
  if (position < 0) return hideTip();
  const facts = axes.map(({ name, stride, size }) => [name, String(digit(position, stride, size))]);
  facts.push(["holds", tile < 0 ? "none of it" : shown.elements(position)]);
  if (tile >= 0) facts.push(["copies", String(shown.tileOf.filter((other) => other === tile).length)]);
  showTip(event, `${shown.holderOf[position]?.on_host ? "the host of " : ""}device ${deviceId(position)}`, facts);
}

if (data.arguments.length) {
  $("mesh").onpointermove = (event) => {
    if (!meshCells) return;
    const { xs, ys, wide, tall } = meshCells;
    const find = (starts, at) => starts.findIndex((start) => at >= start && at < start + 1);
    const [column, row] = [find(xs, event.offsetX / wide), find(ys, event.offsetY / tall)];
    const cell = row * meshColumns + column;
    pointAtDevice(event, column < 0 || row < 0 || cell >= deviceCount ? -1 : positionOf(cell));
  };
  $("tiles").onpointermove = (event) => {
    const column = Math.floor((event.offsetX / $("tiles").clientWidth) * shown.columns);
    const row = Math.max(0, Math.floor((event.offsetY / TILES_HEIGHT) * shown.rows));
    pointAtDevice(event, shown.tileOf.indexOf(row * shown.columns + clamp(column, 0, shown.columns - 1)));
  };
  $("mesh").onpointerleave = $("tiles").onpointerleave = (event) => pointAtDevice(event, -1);
}

