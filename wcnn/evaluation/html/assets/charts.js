// A Plotly chart of lanes (rows of colored intervals) and line plots on one time axis, redrawn on each zoom.
"use strict";

const LINE_COLOR = "#27496d";
const LANE_HEIGHT = 22;
const TREND_HEIGHT = 84;
const TITLE_HEIGHT = 24;
const MARGIN = { l: 76, r: 12, t: 26, b: 56 };
const PLOTLY_CONFIG = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  typesetMath: false,
  doubleClick: "autosize",
  modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "autoScale2d", "toImage"]],
};

// Escapes the HTML tags, entities and MathJax that Plotly would parse in text.
function escapeText(text) {
  return text.replace(/[&<>$]/g, (character) => `&#${character.charCodeAt(0)};`);
}

// Returns the layout of a logarithmic axis whose few ticks include its threshold.
function getScoreScale([low, high]) {
  const range = [Math.log10(low), Math.log10(high)];
  const decades = range[1] - range[0];
  if (decades > 2.5) return { type: "log", range, tick0: 0, dtick: Math.ceil(decades / 4) };
  const tickvals = decades > 1.2 ? [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100] : [0.1, 0.2, 0.5, 1, 2, 5, 10];
  return { type: "log", range, tickvals, ticktext: tickvals.map(String) };
}

// Returns the padded y range of a trend. That of the score includes the threshold of 1.
function getValueRange(trend, points) {
  const limits = trend.isScore ? [trend.threshold] : (trend.normalRange ?? []);
  const values = [...points.map(([, value]) => value), ...limits];
  if (!values.length) return [0, 1];
  const low = Math.min(...values);
  const high = Math.max(...values);
  if (trend.isScore) return [low / 1.3, high * 1.3];
  const padding = 0.06 * (high - low) || 0.01 * Math.abs(high) || 1;
  return [low - padding, high + padding];
}

class Chart {
  constructor(container) {
    this.legend = container.appendChild(document.createElement("div"));
    this.legend.className = "legend";
    this.plot = container.appendChild(document.createElement("div"));
  }

  static computeHeight(laneCount, trendCount) {
    return MARGIN.t + MARGIN.b + laneCount * LANE_HEIGHT + trendCount * (TITLE_HEIGHT + TREND_HEIGHT);
  }

  async show(axis, lanes, trends, range = axis.fullRange) {
    const isFirstDraw = !this.axis;
    Object.assign(this, { axis, lanes, trends });
    await this.draw(range);
    if (isFirstDraw) this.plot.on("plotly_relayout", (change) => this.handleZoom(change));
  }

  handleZoom(change) {
    if (change["xaxis.autorange"]) return this.draw(this.axis.fullRange);
    return this.draw(this.plot.layout.xaxis.range.map((x) => this.axis.fromPlotly(x)));
  }

  draw(range) {
    const height = Chart.computeHeight(this.lanes.length, this.trends.length);
    this.plot.style.height = `${height}px`;
    this.view = this.axis.getView(range, Math.max(this.plot.clientWidth - MARGIN.l - MARGIN.r, 100));
    this.traces = [];
    this.colors = new Map();
    this.layout = {
      margin: MARGIN,
      font: { family: "system-ui, sans-serif", size: 12 },
      showlegend: false,
      hovermode: "closest",
      annotations: [],
      xaxis: {
        type: this.axis.isDated ? "date" : "linear",
        range: range.map((time) => this.axis.toPlotly(time)),
        title: { text: escapeText(this.axis.title), standoff: 2 },
        hoverformat: this.axis.isDated ? "%Y-%m-%d %H:%M:%S" : ",~f",
        exponentformat: "none",
        anchor: "free",
        position: 0,
        zeroline: false,
      },
    };
    const innerHeight = height - MARGIN.t - MARGIN.b;
    let offset = this.lanes.length * LANE_HEIGHT;
    if (this.lanes.length) this.addLanes([1 - offset / innerHeight, 1]);
    const firstTrendAxis = this.lanes.length ? 2 : 1; // The lanes use y axis 1.
    this.trends.forEach((trend, index) => {
      const top = 1 - (offset + TITLE_HEIGHT) / innerHeight;
      offset += TITLE_HEIGHT + TREND_HEIGHT;
      this.addTrend(trend, firstTrendAxis + index, [1 - offset / innerHeight, top]);
    });
    this.drawLegend();
    return Plotly.react(this.plot, this.traces, { ...this.layout, height }, PLOTLY_CONFIG);
  }

  addLanes(domain) {
    const titles = this.lanes.map((lane) => lane.title);
    const range = [titles.length - 0.5, -0.5];
    const ticks = { tickvals: [...titles.keys()], ticktext: titles, showgrid: false, zeroline: false };
    this.layout.yaxis = { domain, range, fixedrange: true, ...ticks };
    this.lanes.forEach((lane, index) => {
      for (const highlight of lane.highlights) {
        const hover = { hoveron: "fills", hoverinfo: "text", text: escapeText(highlight.name) };
        this.addHighlight(highlight, [index - 0.4, index + 0.4], { yaxis: "y", ...hover });
      }
    });
  }

  addTrend(trend, axisNumber, domain) {
    const suffix = axisNumber > 1 ? axisNumber : "";
    const yaxis = `y${suffix}`;
    const lines = this.axis.getLines(trend, this.view);
    const inView = lines.flat().filter(([time]) => time >= this.view.from && time <= this.view.to);
    const range = getValueRange(trend, inView.length ? inView : lines.flat());
    const scale = trend.isScore ? getScoreScale(range) : { range, nticks: 4 };
    this.layout[`yaxis${suffix}`] = { domain, fixedrange: true, zeroline: false, ...scale };
    const anchor = { xref: "paper", yref: "paper", x: 0, y: domain[1], xanchor: "left", yanchor: "bottom" };
    this.layout.annotations.push({ text: escapeText(trend.title), showarrow: false, ...anchor });

    const { from, to } = this.view;
    const background = { yaxis, hoverinfo: "skip" };
    if (trend.normalRange) this.addRectangles([[from, to]], trend.normalRange, { ...background, fillcolor: "#e2f0e2" });
    const shading = { ...background, opacity: trend.highlightOpacity ?? 0.35 };
    for (const highlight of trend.highlights) this.addHighlight(highlight, range, shading);
    if (trend.isScore) {
      const line = { color: "#c0392b", width: 1, dash: "dash" };
      this.addLines([[[from, trend.threshold], [to, trend.threshold]]], { ...background, line });
    }
    const hovertemplate = `%{x}<br>%{y:${trend.isScore ? ".3~r" : ".7~r"}}<extra></extra>`;
    this.addLines(lines, { yaxis, hovertemplate, line: { color: LINE_COLOR, width: 1 } });
    const isolatedPoints = lines.filter((line) => line.length === 1);
    this.addLines(isolatedPoints, { yaxis, hovertemplate, mode: "markers", marker: { color: LINE_COLOR, size: 3 } });
  }

  addHighlight(highlight, extent, style) {
    const intervals = this.axis.getIntervals(highlight.spans, this.view);
    if (intervals.length) this.colors.set(highlight.name, highlight.color);
    this.addRectangles(intervals, extent, { fillcolor: highlight.color, ...style });
  }

  addRectangles(intervals, [low, high], style) {
    const corners = intervals.map(([from, to]) => [[from, low], [from, high], [to, high], [to, low]]);
    this.addLines(corners, { fill: "toself", line: { width: 0, simplify: false }, ...style });
  }

  addLines(lines, style) {
    const points = lines.flatMap((line) => [...line, null]);
    const x = points.map((point) => point && this.axis.toPlotly(point[0]));
    const y = points.map((point) => point && point[1]);
    this.traces.push({ type: "scatter", mode: "lines", x, y, ...style });
  }

  drawLegend() {
    this.legend.replaceChildren();
    for (const [name, color] of this.colors) {
      const entry = this.legend.appendChild(document.createElement("span"));
      entry.textContent = name;
      entry.style.borderColor = color;
    }
  }
}
