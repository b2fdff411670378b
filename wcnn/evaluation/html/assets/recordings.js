// Decodes the output of chart_data.py, and downsamples it to the resolution of a view.
"use strict";

// Reverses the base64 encoding, the zlib compression and the byte shuffling.
async function decodeArray(text, ArrayType) {
  const compressed = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const shuffled = new Uint8Array(await new Response(stream).arrayBuffer());
  const size = ArrayType.BYTES_PER_ELEMENT;
  const count = shuffled.length / size;
  const bytes = new Uint8Array(shuffled.length);
  for (let byte = 0; byte < size; byte++) {
    for (let i = 0; i < count; i++) bytes[i * size + byte] = shuffled[byte * count + i];
  }
  return new ArrayType(bytes.buffer);
}

async function decodeDeltas(text) {
  const numbers = await decodeArray(text, Float64Array);
  for (let i = 1; i < numbers.length; i++) numbers[i] += numbers[i - 1];
  return numbers;
}

async function decodeHighlight(highlight) {
  return { ...highlight, spans: await decodeDeltas(highlight.spans) };
}

async function decodeTrend(trend, sharedHighlights = []) {
  return {
    ...trend,
    rows: await decodeDeltas(trend.rows),
    values: await decodeArray(trend.values, trend.isDouble ? Float64Array : Float32Array),
    highlights: await Promise.all([...sharedHighlights, ...(trend.highlights ?? [])].map(decodeHighlight)),
  };
}

// Returns the first index in a sorted array whose value is at least `value`.
function bisectLeft(sorted, value) {
  let low = 0;
  let high = sorted.length;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

// A recording's times in milliseconds on the local clock, which goes back when daylight saving time ends.
class TimeAxis {
  static async decode(axis) {
    return new TimeAxis(axis, await decodeDeltas(axis.times));
  }

  constructor(axis, times) {
    this.title = axis.title;
    this.isDated = axis.isDated;
    this.period = axis.period || 1000; // in milliseconds
    this.times = times;
    this.fullRange = [times[0], times.at(-1) + this.period];
    this.gaps = []; // the first row after each gap
    for (let row = 1; row < times.length; row++) {
      const step = times[row] - times[row - 1];
      if (step < 0 || step > 1.5 * this.period) this.gaps.push(row);
    }
  }

  // Returns the rows and the visible gaps of a time range that is drawn `pixelCount` wide.
  getView([from, to], pixelCount) {
    const times = this.times;
    const pixelDuration = (to - from) / pixelCount;
    const first = times.findIndex((time) => time + this.period > from);
    const stop = times.findLastIndex((time) => time < to) + 1;
    const gaps = this.gaps.filter((row) => Math.abs(times[row] - times[row - 1] - this.period) > pixelDuration);
    return { from, to, pixelDuration, first: first < 0 ? times.length : first, stop, gaps };
  }

  // Returns a trend as polylines of [time, value], split at gaps, with the min and max of each pixel column.
  getLines({ rows, values }, view) {
    const lines = [[]];
    let minIndex = -1;
    let maxIndex = -1;
    const flushColumn = () => {
      for (const i of new Set([Math.min(minIndex, maxIndex), Math.max(minIndex, maxIndex)])) {
        if (i >= 0) lines.at(-1).push([this.times[rows[i]], values[i]]);
      }
      if (minIndex < 0 && lines.at(-1).length) lines.push([]);
      minIndex = maxIndex = -1;
    };
    const first = Math.max(bisectLeft(rows, view.first) - 1, 0);
    const stop = Math.min(bisectLeft(rows, view.stop) + 1, rows.length);
    let gapIndex = bisectLeft(view.gaps, rows[first] + 1);
    let previousColumn;
    for (let i = first; i < stop; i++) {
      const column = Math.floor((this.times[rows[i]] - view.from) / view.pixelDuration);
      const followsGap = view.gaps[gapIndex] <= rows[i];
      if (followsGap || column !== previousColumn) flushColumn();
      if (followsGap) {
        lines.push([]);
        gapIndex = bisectLeft(view.gaps, rows[i] + 1);
      }
      previousColumn = column;
      if (Number.isNaN(values[i])) continue;
      if (minIndex < 0 || values[i] < values[minIndex]) minIndex = i;
      if (maxIndex < 0 || values[i] > values[maxIndex]) maxIndex = i;
    }
    flushColumn();
    return lines.filter((line) => line.length);
  }

  // Returns row spans as time intervals [from, to], split at gaps and at least two pixels wide.
  getIntervals(spans, view) {
    const intervals = [];
    const addInterval = (start, stop) => {
      const from = this.times[start];
      const to = Math.max(this.times[stop - 1] + this.period, from + 2 * view.pixelDuration);
      const last = intervals.at(-1);
      if (last && from >= last[0] && from <= last[1]) last[1] = Math.max(last[1], to);
      else intervals.push([from, to]);
    };
    for (let i = 0; i < spans.length; i += 2) {
      let start = Math.max(spans[i], view.first);
      const stop = Math.min(spans[i + 1], view.stop);
      if (start >= stop) continue;
      for (let gapIndex = bisectLeft(view.gaps, start + 1); view.gaps[gapIndex] < stop; gapIndex++) {
        addInterval(start, view.gaps[gapIndex]);
        start = view.gaps[gapIndex];
      }
      addInterval(start, stop);
    }
    return intervals;
  }

  // Converts a time to Plotly's x. Dates are strings, as Plotly would read a number in the browser's time zone.
  toPlotly(time) {
    return this.isDated ? new Date(time).toISOString().slice(0, -1).replace("T", " ") : time / 1000;
  }

  fromPlotly(x) {
    if (!this.isDated) return 1000 * x;
    const [day, clock = ""] = x.split(" ");
    return Date.parse(`${day}T${clock}${"00:00:00".slice(clock.length)}Z`);
  }
}
