// A layered layout of one group's children, by the same method as render/diagram/layout.py, with rows of bounded width.

const SLOT_GAP = 16;
const ROW_GAP = 30;
const ROW_WIDTH = 760;
const SWEEPS = 3;

function assignRows(boxes) {
  const feeders = new Set();
  for (const each of boxes) {
    const sources = [...each.sources.keys()];
    if (each.targets.size && sources.length <= 1 && sources.every((source) => feeders.has(source))) {
      if (!each.items && (each.targets.size === 1 || !sources.length)) feeders.add(each);
    }
  }
  // Boxes with no edges between them, as the optimizer's are, make a narrow column.
  const room = boxes.some((each) => each.targets.size) ? ROW_WIDTH : Math.min(ROW_WIDTH, 20 * boxes.length);
  const widths = [];
  const floors = new Map();
  for (const each of boxes) {
    each.row = Math.max(0, ...[...each.sources.keys()].map((source) => source.row + 1));
    if (feeders.has(each)) continue;
    // Boxes that have the same earliest row wrap into the rows below, in order.
    const earliest = each.row;
    each.row = floors.get(earliest) ?? earliest;
    while (widths[each.row] > 0 && widths[each.row] + Math.min(each.width, 200) > room) each.row++;
    floors.set(earliest, each.row);
    widths[each.row] = (widths[each.row] ?? 0) + Math.min(each.width, 200) + SLOT_GAP;
  }
  // A weight and its transpose belong next to their user, not in the top row.
  for (const each of boxes.toReversed()) {
    if (feeders.has(each)) each.row = Math.min(...[...each.targets].map((target) => target.row)) - 1;
  }
}

function newSlot(row, width, height) {
  return { row, width, height, x: 0, y: 0, above: [], below: [] };
}

function connect(upper, lower) {
  if (upper.below.includes(lower)) return;
  upper.below.push(lower);
  lower.above.push(upper);
}

/** An edge over several rows takes a lane in each. Edges share the lanes of whichever of their ends has more edges. */
function routes(boxes, slots) {
  const lanes = { out: new Map(), in: new Map() };
  return boxes.flatMap((target) =>
    [...target.sources.keys()].map((source) => {
      const [table, owner] = source.targets.size >= target.sources.size ? [lanes.out, source] : [lanes.in, target];
      if (!table.has(owner)) table.set(owner, []);
      const path = [slots.get(source)];
      for (let row = source.row + 1; row < target.row; row++) {
        table.get(owner)[row] ??= newSlot(row, 0, 0);
        path.push(table.get(owner)[row]);
      }
      path.push(slots.get(target));
      for (let index = 1; index < path.length; index++) connect(path[index - 1], path[index]);
      return { source, target, path };
    }),
  );
}

/** Depth first, which keeps each connected piece together. */
function firstOrder(slots) {
  const rows = [];
  const seen = new Set();
  const stack = [...slots].reverse();
  while (stack.length) {
    const slot = stack.pop();
    if (seen.has(slot)) continue;
    seen.add(slot);
    rows[slot.row] ??= [];
    rows[slot.row].push(slot);
    stack.push(...[...slot.above, ...slot.below].reverse());
  }
  return rows.filter(Boolean);
}

function pull(slot, neighbours) {
  slot.wanted = neighbours.length ? neighbours.reduce((sum, other) => sum + other.x, 0) / neighbours.length : slot.x;
}

/** Puts a row as near to the wanted positions as its order and widths allow, by pooling adjacent violators. */
function fitRow(row) {
  const pools = [];
  let edge = 0;
  for (const slot of row) {
    slot.x = edge + slot.width / 2;
    edge += slot.width + SLOT_GAP;
    const pool = { total: (slot.wanted ?? 0) - slot.x, count: 1 };
    while (pools.length && pools.at(-1).total / pools.at(-1).count > pool.total / pool.count) {
      const earlier = pools.pop();
      pool.total += earlier.total;
      pool.count += earlier.count;
    }
    pools.push(pool);
  }
  let index = 0;
  for (const { total, count } of pools) for (let left = count; left--; ) row[index++].x += total / count;
}

function position(rows) {
  rows.forEach(fitRow);
  for (let sweep = 0; sweep < 2 * SWEEPS; sweep++) {
    for (const row of sweep % 2 ? rows.toReversed() : rows) {
      for (const slot of row) pull(slot, sweep % 2 ? slot.below : slot.above);
      fitRow(row.sort((a, b) => a.wanted - b.wanted));
    }
  }
  for (let sweep = 0; sweep < 2 * SWEEPS; sweep++) {
    for (const row of sweep % 2 ? rows.toReversed() : rows) {
      for (const slot of row) pull(slot, [...slot.above, ...slot.below]);
      fitRow(row);
    }
  }
}

/** Sets each box's `x` and `y`, its top left corner. Returns the size of the whole, and the slots that each edge passes. */
export function layOut(boxes) {
  assignRows(boxes);
  const slots = new Map(boxes.map((each) => [each, newSlot(each.row, each.width, each.height)]));
  const edges = routes(boxes, slots);
  const rows = firstOrder(slots.values());
  position(rows);
  const left = Math.min(...rows.map((row) => row[0].x - row[0].width / 2));
  const right = Math.max(...rows.map((row) => row.at(-1).x + row.at(-1).width / 2));
  const gap = edges.length ? ROW_GAP : SLOT_GAP;
  let top = 0;
  for (const row of rows) {
    const height = Math.max(...row.map((slot) => slot.height));
    for (const slot of row) Object.assign(slot, { x: slot.x - left, y: top, bottom: top + height });
    top += height + gap;
  }
  for (const [each, slot] of slots) Object.assign(each, { x: slot.x - slot.width / 2, y: slot.y });
  return { width: right - left, height: top - gap, edges };
}
