// The memory in use through the step: one region's filled, and the others' as thin lines.

const CURVE_HEIGHT = 170;

$("memory-region").append(...regions.map((region) => element("option", region.name)));
$("memory-region").selectedIndex = data.timeline.fullest;
$("memory-region").hidden = regions.length < 2;
const memoryRegion = () => regions[$("memory-region").selectedIndex] ?? { memory: [] };
const peakOf = (region) => region.memory.reduce((most, [, size]) => Math.max(most, size), 0);

const redrawMemory = drawing(() => {
  const pen = surface($("curve"), CURVE_HEIGHT);
  const [width, chosen] = [plotWidth($("curve")), memoryRegion()];
  const [peak, limit] = [peakOf(chosen), chosen.memory_limit ?? Infinity];
  // A limit far above the peak would flatten the curve.
  const top = Math.max(1, ...regions.map(peakOf), limit < 2 * peak ? limit : 0) * 1.08;
  const floor = CURVE_HEIGHT - 7;
  const yOf = (size) => floor - (size / top) * (floor - RULER);
  const outline = ({ memory }) => {
    const path = new Path2D();
    path.moveTo(GUTTER, floor);
    memory.forEach(([tick, size], at) => {
      path.lineTo(xOf(tick, width), yOf(size));
      path.lineTo(xOf(memory[at + 1]?.[0] ?? ticks, width), yOf(size));
    });
    path.lineTo(GUTTER + width, floor);
    return path;
  };
  drawRuler(pen, width, floor - 4);
  pen.fillStyle = colour("faint");
  for (const size of [0, peak / 2, peak]) if (!size || yOf(size) < floor - 12) pen.fillText(bytes(size), 0, yOf(size));
  pen.save();
  pen.rect(GUTTER + 1, 0, width - 2, CURVE_HEIGHT);
  pen.clip();
  pen.fillStyle = colour("shade");
  pen.fill(outline(chosen));
  pen.strokeStyle = colour("bubble");
  for (const region of regions) if (region !== chosen) pen.stroke(outline(region));
  pen.strokeStyle = colour("accent");
  pen.stroke(outline(chosen));
  pen.restore();
  if (limit <= top) {
    pen.fillStyle = colour("stall");
    pen.fillRect(GUTTER, Math.round(yOf(limit)), width, 1);
    pen.fillText(`limit ${bytes(limit)}`, GUTTER + 6, yOf(limit) - 7);
  }
});

steer($("curve"), (event) => {
  const [{ memory, memory_limit: limit }, tick] = [memoryRegion(), tickAt($("curve"), event.offsetX)];
  const size = memory[bisect(memory.length, (at) => memory[at][0] <= tick) - 1]?.[1];
  if (size === undefined || event.offsetX < GUTTER) return hideTip();
  const room = limit ? [[size > limit ? "over the limit by" : "free", bytes(Math.abs(limit - size))]] : [];
  showTip(event, bytes(size), [["at", duration(tick)], ...room]);
});
$("memory-region").onchange = redrawMemory;

