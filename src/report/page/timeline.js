// The timeline, and the view of the step that it shares with the memory curve.

const { ticks, labels, regions, step_seconds: stepSeconds } = data.timeline;
const [GUTTER, RULER, LANE, HEADING, TALLEST] = [84, 22, 19, 20, 620];
// Slices narrower than this many pixels are blended with their neighbours.
const NARROW = 2;
const SHORTEST_VIEW = 100;

const duration = (length) => seconds((length / ticks) * stepSeconds);
const palette = [...new Set(labels.map((label) => label.colour)), "line"];
for (const label of labels) {
  label.shade = palette.indexOf(label.colour);
  label.place = label.name.split(/ at (.*)/s)[1];
  label.text = [label.name, ...Object.values(label.details).filter((value) => value.length)].join(" ").toLowerCase();
  label.isFound = true;
}
for (const region of regions) {
  region.isOpen = regions.length <= 2;
  for (const lane of region.lanes) {
    let now = 0;
    lane.ends = Int32Array.from(lane.slices, ([gap, length]) => (now += gap + length));
    lane.starts = lane.ends.map((end, at) => end - lane.slices[at][1]);
    lane.marks = Int32Array.from(lane.slices, (slice) => slice[2]);
    delete lane.slices;
  }
}

const view = { start: 0, span: ticks };
const plotWidth = (canvas) => Math.max(1, canvas.clientWidth - GUTTER);
const tickAt = (canvas, x) => view.start + ((x - GUTTER) / plotWidth(canvas)) * view.span;
const xOf = (tick, width) => GUTTER + clamp(((tick - view.start) / view.span) * width, 0, width);

function setView(start, span) {
  view.span = clamp(span, SHORTEST_VIEW, ticks);
  view.start = clamp(start, 0, ticks - view.span);
  $("view").value = view.span < ticks ? `${duration(view.span)} from ${duration(view.start)}` : "";
  hideTip();
  redrawTimeline();
  redrawMemory();
}

function zoom(factor, around = view.start + view.span / 2) {
  const span = clamp(view.span * factor, SHORTEST_VIEW, ticks);
  setView(around - ((around - view.start) * span) / view.span, span);
}

// Lets the wheel, the keys and dragging move the view. `hover` gets the other moves of the pointer.
function steer(canvas, hover) {
  const move = (share) => setView(view.start + share * view.span, view.span);
  let lastX = null;
  canvas.onpointerdown = (event) => ((lastX = event.clientX), canvas.setPointerCapture(event.pointerId));
  canvas.onlostpointercapture = () => (lastX = null);
  canvas.onpointerleave = hideTip;
  canvas.onpointermove = (event) => {
    if (lastX === null) return hover(event);
    move((lastX - event.clientX) / plotWidth(canvas));
    lastX = event.clientX;
  };
  canvas.onwheel = (event) => {
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(clamp(event.deltaY, -50, 50) / 100), tickAt(canvas, event.offsetX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) move(event.deltaX / plotWidth(canvas));
    else return;
    event.preventDefault();
  };
  const keys = { w: () => zoom(0.7), s: () => zoom(1 / 0.7), a: () => move(-0.15), d: () => move(0.15) };
  canvas.onkeydown = (event) => void (event.ctrlKey || event.metaKey || keys[event.key]?.());
}

function drawRuler(pen, width, height) {
  pen.clearRect(0, 0, GUTTER + width, RULER);
  if (!(stepSeconds > 0)) return;
  const perTick = stepSeconds / ticks;
  const [start, end] = [view.start * perTick, (view.start + view.span) * perTick];
  const least = ((end - start) * 110) / width;
  const gap = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(least))).find((gap) => gap >= least);
  const [size, unit] = [[1, "s"], [1e-3, "ms"], [1e-6, "us"]].find(([size]) => end >= size) ?? [1e-9, "ns"];
  const decimals = clamp(Math.ceil(-Math.log10(gap / size) - 1e-9), 0, 20);
  for (let mark = Math.ceil(start / gap); mark * gap < end; mark++) {
    const x = Math.round(xOf((mark * gap) / perTick, width));
    const text = `${Math.abs((mark * gap) / size).toFixed(decimals)} ${unit}`;
    pen.fillStyle = colour("faint");
    if (x + 4 + pen.measureText(text).width < GUTTER + width) pen.fillText(text, x + 4, RULER / 2);
    pen.globalCompositeOperation = "destination-over";
    pen.fillStyle = colour("line");
    pen.fillRect(x, 4, 1, height);
    pen.globalCompositeOperation = "source-over";
  }
}

// The headings and the lanes that show, each with its top.
function timelineRows() {
  const rows = [];
  let top = RULER;
  for (const region of regions) {
    if (regions.length > 1) rows.push({ region, top }), (top += HEADING);
    const shows = (lane) => lane.is_main || (region.isOpen && (!lane.is_extra || $("queues").checked));
    for (const lane of region.lanes.filter(shows)) rows.push({ lane, top }), (top += LANE);
  }
  return { rows, height: top + 2 };
}

function drawLane(pen, { starts, ends, marks }, top, width) {
  const [height, onlyCritical] = [LANE - 2, $("critical").checked];
  const cover = new Float32Array((width + 1) * palette.length);
  let at = bisect(ends.length, (at) => ends[at] <= view.start);
  for (; at < ends.length && starts[at] < view.start + view.span; at++) {
    const label = labels[marks[at] >> 1];
    const isLit = label.isFound && (!onlyCritical || marks[at] & 1);
    const shade = isLit ? label.shade : palette.length - 1;
    const left = xOf(starts[at], width);
    const right = xOf(ends[at], width);
    if (right - left < NARROW) {
      for (let x = Math.floor(left); x < right; x++) {
        cover[shade * (width + 1) + x - GUTTER] += Math.min(right, x + 1) - Math.max(left, x);
      }
      continue;
    }
    pen.fillStyle = colour(palette[shade]);
    pen.fillRect(left, top, right - left - (right - left > 5 ? 0.7 : 0), height);
    const letters = Math.floor((right - left - 6) / 6);
    if (letters < 7) continue;
    pen.fillStyle = colour(isLit ? "on-colour" : "faint");
    const text = label.name.length > letters ? `${label.name.slice(0, letters - 1)}…` : label.name;
    pen.fillText(text, left + 3, top + height / 2 + 0.5, right - left - 6);
  }
  // In each column of pixels, the narrow slices are stacked by their share of its time.
  const stacked = new Float32Array(width + 1);
  palette.forEach((name, shade) => {
    pen.fillStyle = colour(name);
    for (let x = 0; x < width; x++) {
      const part = cover[shade * (width + 1) + x] * height;
      if (part > 0) pen.fillRect(GUTTER + x, top + height - (stacked[x] += part), 1, part);
    }
  });
}

const redrawTimeline = drawing(() => {
  const [canvas, { rows, height }] = [$("slices"), timelineRows()];
  canvas.parentNode.style.height = `${height}px`;
  const pen = surface(canvas, Math.min(height, TALLEST));
  const [width, scrolled] = [plotWidth(canvas), $("scroller").scrollTop];
  for (const { region, lane, top } of rows) {
    const y = top - scrolled;
    if (y < 0 || y > TALLEST) continue;
    pen.fillStyle = colour(lane ? "faint" : "ink");
    if (lane) pen.fillText(lane.name, 0, y + LANE / 2, GUTTER - 6), drawLane(pen, lane, y, width);
    else pen.fillText(`${region.isOpen ? "▾" : "▸"} ${region.name}`, 0, y + HEADING / 2 + 1);
  }
  drawRuler(pen, width, height);
});

// The heading or the slice under the pointer. A slice may be missed by a pixel or two.
function pointedAt({ offsetX, offsetY }) {
  const y = offsetY + $("scroller").scrollTop;
  const { region, lane } = (offsetY > RULER && timelineRows().rows.findLast((row) => row.top <= y)) || {};
  if (!lane || offsetX < GUTTER) return { region };
  for (const slack of [0, NARROW]) {
    const [from, to] = [offsetX - slack, offsetX + slack].map((x) => tickAt($("slices"), x));
    const at = bisect(lane.ends.length, (at) => lane.ends[at] < from);
    if (lane.starts[at] <= to) return { slice: { start: lane.starts[at], end: lane.ends[at], mark: lane.marks[at] } };
  }
  return {};
}

function sliceFacts({ start, end, mark }) {
  const share = Number(((100 * (end - start)) / ticks).toPrecision(2));
  const facts = [["takes", `${duration(end - start)}, ${share}% of the step`], ["starts at", duration(start)]];
  for (const [name, value] of Object.entries(labels[mark >> 1].details)) {
    if (name.endsWith("_us")) facts.push([`${name.slice(0, -3)} busy`, seconds(value / 1e6)]);
    else if (name !== "critical") facts.push([name, name === "bytes" ? bytes(value) : String(value)]);
  }
  return mark & 1 ? [...facts, ["on", "the critical path"]] : facts;
}

function findInTimeline(query) {
  const matches = matcher(($("find").value = query));
  for (const label of labels) label.isFound = matches(label.text, label.place);
  const lanes = regions.flatMap((region) => region.lanes);
  const found = lanes.reduce((sum, lane) => sum + lane.marks.filter((mark) => labels[mark >> 1].isFound).length, 0);
  $("found").value = query ? `Slices found: ${found}.` : "";
  redrawTimeline();
}

steer($("slices"), (event) => {
  const { region, slice } = pointedAt(event);
  $("slices").style.cursor = region ? "pointer" : "";
  if (slice) showTip(event, labels[slice.mark >> 1].name, sliceFacts(slice));
  else hideTip();
});
$("slices").onclick = (event) => {
  const { region } = pointedAt(event);
  if (region) (region.isOpen = !region.isOpen), redrawTimeline();
};
$("slices").ondblclick = (event) => {
  const { slice } = pointedAt(event);
  if (slice) setView(slice.start - (slice.end - slice.start) / 10, (slice.end - slice.start) * 1.2);
};
$("scroller").onscroll = $("critical").onchange = $("queues").onchange = redrawTimeline;
$("find").oninput = () => findInTimeline($("find").value);
$("zoom-in").onclick = () => zoom(0.5);
$("zoom-out").onclick = () => zoom(2);
$("zoom-reset").onclick = () => setView(0, ticks);

