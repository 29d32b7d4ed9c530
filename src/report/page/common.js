// What all drawings share. Names from the program only ever become text nodes or canvas text.

const $ = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

const packed = Uint8Array.from(atob($("data").textContent), (letter) => letter.charCodeAt(0));
const data = await new Response(new Response(packed).body.pipeThrough(new DecompressionStream("gzip"))).json();

function scaled(value, step, units) {
  let unit = 0;
  for (; Math.round(value) >= step && unit + 1 < units.length; unit++) value /= step;
  return `${Number(value.toPrecision(value < 1000 ? 3 : 4))} ${units[unit]}`;
}
const bytes = (size) => scaled(size, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const seconds = (time) => (time ? scaled(time * 1e9, 1000, ["ns", "us", "ms", "s"]) : "0 s");

// The first index below `count` that is not before what is sought, or `count`.
function bisect(count, isBefore) {
  let low = 0;
  for (let high = count; low < high; ) {
    const middle = (low + high) >> 1;
    if (isBefore(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

// A test for a filter's text: every word must occur, or, in quotes, it must be the whole source line.
function matcher(query) {
  const quoted = /^"(.*)"$/s.exec(query)?.[1];
  const words = query.toLowerCase().split(/\s+/);
  return (text, place) => (quoted === undefined ? words.every((word) => text.includes(word)) : place === quoted);
}

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function showTip(event, title, facts) {
  const tip = $("tip");
  const lines = facts.map(([name, value]) => element("div", element("span", `${name} `), value));
  tip.replaceChildren(element("b", title), ...lines);
  tip.hidden = false;
  const above = event.clientY + tip.offsetHeight + 20 > innerHeight;
  tip.style.left = `${clamp(event.clientX + 14, 0, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.max(0, event.clientY + (above ? -tip.offsetHeight - 10 : 16))}px`;
}
const hideTip = () => ($("tip").hidden = true);

// A colour of the style sheet, in the present theme.
const colours = new Map();
function colour(name) {
  if (!colours.has(name)) {
    $("data").style.color = `var(--${name})`;
    colours.set(name, getComputedStyle($("data")).color);
  }
  return colours.get(name);
}

// Clears a canvas, and gives its context in CSS pixels.
function surface(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}

// Registers a drawing, and returns a function that has it drawn in the next frame.
const drawings = [];
function drawing(draw) {
  let isDue = false;
  const request = () => {
    if (!isDue) requestAnimationFrame(() => ((isDue = false), draw()));
    isDue = true;
  };
  drawings.push(request);
  return request;
}
function redrawAll() {
  colours.clear();
  drawings.forEach((request) => request());
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = redrawAll;
$("theme").onclick = () => {
  const { style } = document.documentElement;
  style.colorScheme = (style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches) ? "light" : "dark";
  redrawAll();
};
addEventListener("resize", redrawAll);
addEventListener("scroll", hideTip);

// In a notebook's frame, following a link to a section would load the notebook itself.
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => (event.preventDefault(), $(link.getAttribute("href").slice(1)).scrollIntoView());
}

