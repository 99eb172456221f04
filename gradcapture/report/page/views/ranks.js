// The ranks side by side: a lane for each, with the calls of each collective joined.

import { classes, explanation, fill, html, legend, section, svg } from "../dom.js";
import { clipped, counted, grouped, some } from "../format.js";
import { sourceBlock } from "../graph/panel.js";
import { link, state } from "../state.js";
import { part } from "../store.js";
import { cardList, findingCard } from "./cards.js";
import { lanesOf, schedule } from "./schedule.js";

const LANE_HEIGHT = 84;
const LANE_TOP = 50;
const COLUMNS_SHOWN = 200;
const TROUBLES = { absent: "never completes", mismatch: "the calls disagree", stuck: "did not finish" };
let groupLanes = null;

export async function ranksView(main, here) {
  const data = await part(here.step.lanes);
  return () => drawRanks(main, here, data);
}

function drawRanks(main, here, data) {
  const { side, step, entry } = here;
  const together = groupLanes ?? step.graphs.length > 8;
  const lanes = lanesOf(data, step, together);
  const { matches, columns } = schedule(data, lanes);
  const troubled = matches.filter((match) => match.trouble);
  const selected = matches.find((match) =>
    match.calls.some((call) => call.id === state.node && lanes[call.row].ranks.includes(entry.rank)),
  );
  const [board, details, pager] = [html("div", { class: "board" }), html("div"), html("span", { class: "pager" })];
  let chosen = selected ?? troubled[0] ?? matches[0];

  function draw(first) {
    const scrolled = board.lastChild?.scrollLeft ?? 0;
    const choose = (match) => {
      chosen = match;
      draw(first);
      board.querySelector(".match.chosen")?.focus({ preventScroll: true });
    };
    const count = Math.min(COLUMNS_SHOWN, columns - first);
    const pitch = Math.max(66, (board.clientWidth - 150) / (count + 1.6));
    const frame = { first, count, pitch, x: (column) => (column - first + 1) * pitch };
    const names = lanes.map((lane) =>
      link(
        { view: "graph", rank: lane.rank, node: null },
        { title: some("rank", lane.ranks) },
        html("b", null, clipped(some("rank", lane.ranks), 16)),
        html("small", null, counted(opsOf(lane), "op")),
      ),
    );
    const visible = matches.filter((match) =>
      match.calls.some((call) => call.column >= first && call.column < first + count),
    );
    const size = { width: (count + 1.6) * pitch, height: lanes.length * LANE_HEIGHT + 16 };
    const drawing = svg(
      "svg",
      { class: "lanes", ...size },
      lanes.map((lane) => drawLane(lane, frame, columns)),
      visible.map((match) => drawMatch(match, frame, match === chosen, choose)),
    );
    fill(board, html("div", { class: "lane-names" }, names), html("div", { class: "scroll" }, drawing));
    board.lastChild.scrollLeft = scrolled;
    const turn = (text, to) =>
      html("button", { type: "button", disabled: to < 0 || to >= columns, onclick: () => draw(to) }, text);
    fill(
      pager,
      columns > COLUMNS_SHOWN && [
        turn("Earlier", first - COLUMNS_SHOWN),
        `${grouped(first + 1)} to ${grouped(first + count)} of ${grouped(columns)}`,
        turn("Later", first + COLUMNS_SHOWN),
      ],
    );
    fill(details, chosen && matchTable(chosen, lanes));
    return frame;
  }

  const onchange = () => {
    groupLanes = !together;
    drawRanks(main, here, data);
  };
  const toggle =
    step.graphs.length > 1 &&
    html(
      "label",
      null,
      html("input", { type: "checkbox", checked: together, onchange }),
      " one lane for identical ranks",
    );
  const findings = side.findings.filter(
    (each) => each.step === step.step && (each.collective || each.name === "unfinished-step"),
  );
  const kinds = [
    ...["forward", "backward", "optimizer", "other", "collective"].map((kind) => [kind, kind]),
    ["error", "hang or mismatch"],
  ];
  const tools = html("div", { class: "between" }, legend(kinds), pager, toggle);
  const note = html(
    "p",
    { class: "faint" },
    "Left to right is order, not time. Click a collective to compare its calls.",
  );
  const lanesSection = section(
    `Ranks side by side · step ${step.step}`,
    verdict(data, lanes, troubled, side),
    tools,
    board,
    matches.length > 0 && note,
  );
  fill(
    main,
    html(
      "div",
      { class: "sheet wide" },
      lanesSection,
      details,
      findings.length > 0 && section("Findings", cardList(findings, findingCard)),
    ),
  );
  const frame = draw(Math.floor((chosen?.column ?? 0) / COLUMNS_SHOWN) * COLUMNS_SHOWN);
  if (chosen) board.lastChild.scrollLeft = frame.x(chosen.column) - board.clientWidth / 2;
}

function opsOf(lane) {
  return lane.phases.reduce((sum, [, , first, past]) => sum + past - first, 0);
}

function verdict(data, lanes, troubled, side) {
  const stopped = lanes
    .filter((lane) => lane.stopped)
    .flatMap((lane) => lane.ranks)
    .sort((a, b) => a - b);
  if (troubled.length) {
    const { trouble, calls, absent } = troubled[0];
    const callers = calls.flatMap((call) => lanes[call.row].ranks).sort((a, b) => a - b);
    const what = `The ${calls[0].kind} of ${some("rank", callers)}`;
    const text = {
      absent: `${what} has no matching call on ${some("rank", absent)}.`,
      mismatch: `The calls of ${some("rank", callers)} are paired with each other, and disagree.`,
      stuck: `${what} did not finish.`,
    }[trouble];
    return html(
      "p",
      { class: "notice error" },
      html("b", null, text),
      troubled.length > 1 && ` ${counted(troubled.length - 1, "later collective")} also went wrong.`,
    );
  }
  if (stopped.length)
    return html("p", { class: "notice error" }, `The step did not reach its end on ${some("rank", stopped)}.`);
  if (!data.matches.length)
    return explanation(
      side.worldSize > 1
        ? "No rank called a collective in this step."
        : "This job has one process, and called no collective.",
    );
  const partial = side.jobs.length < side.worldSize ? " on the ranks that were captured" : "";
  return html("p", { class: "good" }, `${counted(data.matches.length, "collective")}, matched${partial}.`);
}

function laneY(row) {
  return LANE_TOP + row * LANE_HEIGHT;
}

/** The phases as a band. Between two collectives, ops are spread evenly. */
function drawLane(lane, frame, columns) {
  const past = lane.phases.at(-1)?.[3] ?? 0;
  const last = lane.calls.at(-1);
  const end = lane.stopped ? (last?.column ?? -1) + (last && last.id >= past - 2 ? 0.01 : 0.6) : columns + 0.4;
  const anchors = [[-0.5, -0.9], ...lane.calls.map((call) => [call.id, call.column]), [past - 0.5, end]];
  let index = 1;
  const xOf = (id) => {
    while (index < anchors.length - 1 && anchors[index][0] < id) index++;
    const [[id1, column1], [id2, column2]] = [anchors[index - 1], anchors[index]];
    const column = column1 + ((column2 - column1) * (id - id1)) / (id2 - id1 || 1);
    return frame.x(Math.max(frame.first - 1, Math.min(frame.first + frame.count + 0.6, column)));
  };
  const y = laneY(lane.row);
  const several = lane.phases.some(([, microbatch]) => microbatch);
  const bands = lane.phases.map(([phase, microbatch, first, stop]) => {
    const [x, right] = [xOf(first - 0.5), xOf(stop - 0.5)];
    if (right <= x) return null;
    const numbered = several && (phase === "forward" || phase === "backward") ? microbatch : "";
    const name = `${phase}${numbered === "" ? "" : ` #${numbered}`}`;
    const text =
      [name, numbered === "" ? "" : `${phase[0].toUpperCase()}${numbered}`].find(
        (each) => each.length * 6.2 + 22 < right - x,
      ) ?? "";
    const parts = [
      svg("rect", { x, y: y - 11, width: Math.max(1, right - x - 1), height: 22, rx: 3 }),
      svg("text", { x: (x + right) / 2, y: y + 26 }, text),
    ];
    return link(
      { view: "graph", rank: lane.rank, phase: null, node: first },
      { svg, class: `band ${phase}`, tabindex: -1 },
      svg("title", null, `${name}: ${counted(stop - first, "op")}`),
      parts,
    );
  });
  const x = frame.x(end);
  const waiting = lane.calls.some((call) => call.stuck);
  const stop =
    lane.stopped &&
    !waiting &&
    svg(
      "g",
      { class: "stop" },
      svg("path", { d: `M${x} ${y - 15}v30` }),
      svg("text", { x: x + 14, y: y + 4 }, "recording ends"),
    );
  return [svg("path", { class: "rail", d: `M0 ${y}H${frame.x(frame.first + frame.count + 0.6)}` }), bands, stop];
}

function drawMatch(match, frame, chosen, choose) {
  const { calls, missing, trouble } = match;
  const points = calls.map((call) => ({ x: frame.x(call.column), y: laneY(call.row), call }));
  const ghosts = missing.map((row) => ({ x: points[0].x, y: laneY(row) }));
  const line = (ends, kind) =>
    svg("path", { class: kind, d: ends.map(({ x, y }, index) => `${index ? "L" : "M"}${x} ${y}`).join("") });
  const differing = trouble === "mismatch";
  const dots = points.map(({ x, y, call }, index) => [
    call.stuck && svg("circle", { class: "halo", cx: x, cy: y, r: 15 }),
    svg("circle", { class: call.kind === "recv" && "hollow", cx: x, cy: y, r: 7 }),
    (index === 0 || trouble || call.kind !== calls[0].kind) &&
      svg(
        "text",
        { x, y: y - (call.stuck ? 21 : 17) },
        differing && frame.pitch > 170
          ? call.text.split(", ranks")[0]
          : frame.pitch < 90
            ? call.kind.replace("reduce_scatter", "red_scatter")
            : call.kind,
      ),
    call.stuck && svg("text", { class: "after", x: x + 21, y: y + 4 }, "waits here"),
  ]);
  const crosses = ghosts.map(({ x, y }) => [
    line([points[0], { x, y }], "join broken"),
    svg("circle", { class: "hollow broken", cx: x, cy: y, r: 11 }),
    svg("path", { class: "join", d: `M${x - 4} ${y - 4}l8 8m0 -8l-8 8` }),
    svg("text", { class: "after", x: x + 18, y: y + 4 }, "never calls it"),
  ]);
  const onkeydown = (event) => event.key === "Enter" && choose(match);
  const attributes = {
    class: classes("match", trouble && "trouble", chosen && "chosen"),
    tabindex: 0,
    role: "button",
    onclick: () => choose(match),
    onkeydown,
  };
  return svg("g", attributes, svg("title", null, calls[0].text), line(points, "join"), crosses, dots);
}

function matchTable({ calls, absent, trouble }, lanes) {
  const rows = calls.map((call) =>
    html(
      "tr",
      null,
      html("th", null, some("rank", lanes[call.row].ranks)),
      html("td", null, html("code", null, call.text), call.stuck && html("b", { class: "bad" }, " unfinished")),
      html("td", null, html("code", null, call.module)),
      html("td", null, call.source && sourceBlock(call.source)),
      html("td", null, link({ view: "graph", rank: call.rank, phase: null, node: call.id }, null, `node ${call.id}`)),
    ),
  );
  const nobody =
    absent.length > 0 &&
    html("tr", null, html("th", null, some("rank", absent)), html("td", { class: "bad", colspan: 4 }, "no such call"));
  const head = html(
    "tr",
    null,
    ["", "call", "module", "source", ""].map((title) => html("th", null, title)),
  );
  return section(
    `Selected collective${trouble ? ` · ${TROUBLES[trouble]}` : ""}`,
    html(
      "div",
      { class: "scroll" },
      html("table", { class: "calls" }, html("thead", null, head), html("tbody", null, rows, nobody)),
    ),
  );
}
