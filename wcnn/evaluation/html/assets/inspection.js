// The inspection page. It may have thousands of trends, so each chart is drawn when it scrolls into view.
"use strict";

const TRENDS_PER_CHART = 8;
const data = JSON.parse(document.getElementById("data").textContent);
const pendingDraws = new Map();

async function drawTrends(container, recording, trends) {
  recording.decodedAxis ??= TimeAxis.decode(recording.axis);
  const decoded = await Promise.all(trends.map((trend) => decodeTrend(trend, recording.highlights)));
  await new Chart(container).show(await recording.decodedAxis, [], decoded);
}

const observer = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    observer.unobserve(target);
    pendingDraws.get(target)?.();
    pendingDraws.delete(target);
  }
});

document.querySelectorAll(".trends").forEach((section, index) => {
  const recording = data.charts[index];
  for (let start = 0; start < recording.trends.length; start += TRENDS_PER_CHART) {
    const trends = recording.trends.slice(start, start + TRENDS_PER_CHART);
    const container = section.appendChild(document.createElement("div"));
    container.style.minHeight = `${Chart.computeHeight(0, trends.length)}px`;
    pendingDraws.set(container, () => drawTrends(container, recording, trends));
    observer.observe(container);
  }
});
