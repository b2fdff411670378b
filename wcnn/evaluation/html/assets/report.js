// The report page: the sortable table of alarms, and the timeline of the selected recording or alarm.
"use strict";

const DEFAULT_TAG_COUNT = 3;
const data = JSON.parse(document.getElementById("data").textContent);
const recordingSelect = document.getElementById("recording");
const timeline = new Chart(document.getElementById("timeline"));
const rows = [...document.querySelectorAll("#alarms tbody tr")];
let latestRequestId = 0;

// Shows a recording with the most frequent tags of its alarms or, given `alarm`, that alarm with its tags.
async function showTimeline(recordingIndex, alarm) {
  const requestId = ++latestRequestId;
  const chart = data.charts[recordingIndex];
  const axis = await TimeAxis.decode(chart.axis);
  const lanes = [];
  for (const lane of chart.lanes) {
    lanes.push({ ...lane, highlights: await Promise.all(lane.highlights.map(decodeHighlight)) });
  }
  const alarmTrends = alarm?.tags.map((tag) => chart.trends.find((trend) => trend.tag === tag));
  const tagTrends = alarmTrends ?? chart.trends.slice(0, DEFAULT_TAG_COUNT);
  const panels = [{ ...chart.score, isScore: true }, ...tagTrends];
  const alarmHighlights = chart.lanes.at(-1).highlights;
  const decodePanel = (panel) => decodeTrend({ ...panel, highlightOpacity: 0.15 }, alarmHighlights);
  const trends = await Promise.all(panels.map(decodePanel));
  let range = axis.fullRange;
  if (alarm) {
    const from = axis.times[alarm.start];
    const to = axis.times[alarm.stop - 1];
    const margin = Math.max(data.marginRows * axis.period, (to - from) / 10);
    range = [Math.max(from - 2 * margin, range[0]), Math.min(to + margin, range[1])];
  }
  if (requestId !== latestRequestId) return;
  recordingSelect.selectedIndex = recordingIndex;
  await timeline.show(axis, lanes, trends, range);
}

function selectRow(row) {
  document.querySelector("#alarms .selected")?.classList.remove("selected");
  row?.classList.add("selected");
}

function sortRows(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const collator = new Intl.Collator(undefined, { numeric: true });
  const entries = rows.map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, order: Number(cell.dataset.order), text: cell.textContent };
  });
  entries.sort((a, b) => sign * (Number.isNaN(a.order) ? collator.compare(a.text, b.text) : a.order - b.order));
  const visibleCount = rows.filter((row) => !row.hidden).length;
  const body = rows[0].parentNode;
  body.replaceChildren();
  entries.forEach(({ row }, index) => {
    row.hidden = index >= visibleCount;
    body.append(row);
  });
  document.getElementById("alarm-box").scrollTop = 0;
}

rows.forEach((row, index) => {
  const alarm = data.alarms[index];
  row.tabIndex = 0;
  row.onclick = () => {
    selectRow(row);
    showTimeline(alarm.recording, alarm);
  };
  row.onkeydown = (event) => event.key === "Enter" && row.click();
});
for (const heading of document.querySelectorAll("#alarms th")) heading.onclick = () => sortRows(heading);
document.getElementById("all-alarms")?.addEventListener("click", (event) => {
  for (const row of rows) row.hidden = false;
  event.target.hidden = true;
});
recordingSelect.onchange = () => {
  selectRow(null);
  showTimeline(recordingSelect.selectedIndex);
};
showTimeline(data.alarms[0]?.recording ?? 0);
