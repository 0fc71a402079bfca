// A message's body: as text if it is text, and otherwise as a hex dump.

const FIRST_TEXT_BYTES = 2000;
const FIRST_BINARY_BYTES = 128;
const LINE_BYTES = 16;
const UNPRINTABLE = /[\0-\x08\v\f\x0e-\x1f\x7f-\x9f]/;

export function fromBase64(encoded) {
  return Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
}

/** Throws unless it is UTF-8. With `isStart`, a character that the cut went through is left out. */
function decode(bytes, isStart = false) {
  return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes, { stream: isStart });
}

function isText(bytes) {
  try {
    return !UNPRINTABLE.test(decode(bytes));
  } catch {
    return false;
  }
}

function hexDump(bytes) {
  const hex = (number, digits) => number.toString(16).padStart(digits, "0");
  const lines = [];
  for (let offset = 0; offset < bytes.length; offset += LINE_BYTES) {
    const line = [...bytes.subarray(offset, offset + LINE_BYTES)];
    const codes = line.map((byte, index) => hex(byte, 2) + (index % 2 ? " " : "")).join("");
    const letters = line.map((byte) => (byte >= 0x20 && byte < 0x7f ? String.fromCharCode(byte) : ".")).join("");
    lines.push(`${hex(offset, 4)}  ${codes.padEnd(2.5 * LINE_BYTES)} ${letters}`);
  }
  return lines.join("\n");
}

/** How to show a body: its `start`, and `whole()` if the start is not all of it. */
export function render(bytes) {
  const binary = !isText(bytes);
  const limit = binary ? FIRST_BINARY_BYTES : FIRST_TEXT_BYTES;
  const show = binary ? hexDump : decode;
  if (bytes.length <= limit) return { binary, start: show(bytes) };
  return { binary, start: `${show(bytes.subarray(0, limit), true)}${binary ? "\n" : ""}…`, whole: () => show(bytes) };
}

export function download(bytes, name) {
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}
