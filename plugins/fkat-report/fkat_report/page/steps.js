// The steps as _series.py packs them, and their grouping for whatever part of the run is in view.
const data = JSON.parse(document.getElementById("data").textContent);
const PHASES = data.phases.map((phase) => phase.name);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const highest = (values) => values.reduce((top, value) => Math.max(top, value), -Infinity);
const quantile = (values, share) => values.toSorted((a, b) => a - b)[Math.floor((values.length - 1) * share)];

// By rank: the `width` of its stretches, and for each the `count` of steps, the `slowest` one's seconds by phase, its
// `number`, and the `total` of all by phase.
async function unpackSteps({ ranks, records, featured, fine, coarse }) {
  const packed = new Blob([Uint8Array.from(atob(records), (letter) => letter.charCodeAt(0))]);
  const bytes = new DataView(await new Response(packed.stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer());
  let at = 0;
  const half = () => {
    const bits = bytes.getUint16((at += 2) - 2, true), exponent = bits >> 10;
    return exponent ? (1024 + (bits & 1023)) * 2 ** (exponent - 25) : bits * 2 ** -24;
  };
  const stretch = () => {
    const count = bytes.getUint32(at, true), number = bytes.getUint32(at + 4, true), profiled = bytes.getUint8(at + 8);
    at += 9;
    const slowest = PHASES.map(half), total = slowest.map((own) => own + half() * (count - 1));
    return { count, number, slowest, total, rss: half() * 1e9, hasProfiled: profiled > 0, isProfiled: profiled > 1 };
  };
  return new Map(ranks.map(({ rank, stretches: length }) => {
    const stretches = Array.from({ length }, stretch);
    stretches.forEach((one, index) => {
      // Closing a window is charged to the step after it, which is no pause of the job's either.
      const isAfterWindow = one.hasProfiled || stretches[index - 1]?.hasProfiled;
      one.isOurs = one.isProfiled || (isAfterWindow && one.slowest[PHASES.indexOf("fkat")] > sum(one.slowest) / 2);
    });
    return [rank, { width: featured.includes(rank) ? fine : coarse, stretches }];
  }));
}

// The multiple of `width` that cuts the view into at most so many groups.
const groupWidth = ([from, to], width, most) => width * Math.max(Math.ceil((to - from) / most / width), 1);

// The stretches in view, merged to groups of `width` steps. Profiled steps count only where there are no others.
function groupsOf(stretches, [from, to], width) {
  const members = new Map(), { first, last } = data.steps;
  for (const stretch of stretches) {
    const start = stretch.number - ((stretch.number - first) % width);
    if (start + width - 0.5 > from && start - 0.5 < to) members.get(start)?.push(stretch) ?? members.set(start, [stretch]);
  }
  return [...members].map(([start, all]) => {
    const plain = all.filter((one) => !one.isProfiled), counted = plain.length ? plain : all;
    const { number, slowest, isOurs } = counted.reduce((a, b) => (sum(b.slowest) > sum(a.slowest) ? b : a));
    return {
      start, end: Math.min(start + width - 1, last), number, slowest, isOurs,
      count: sum(counted.map((one) => one.count)),
      total: PHASES.map((_, phase) => sum(counted.map((one) => one.total[phase]))),
      rss: highest(counted.map((one) => one.rss)),
      hasProfiled: all.some((one) => one.hasProfiled), isProfiled: !plain.length,
    };
  });
}

const ownTime = (phases) => sum(phases) - phases[PHASES.indexOf("wait")] - phases[PHASES.indexOf("fkat")];
const meanOf = (group) => group.total.map((seconds) => seconds / group.count);
const meanOfOthers = (group) => group.total.map((seconds, phase) => (seconds - group.slowest[phase]) / (group.count - 1));

const threeDigits = (value) => String(Number(value.toPrecision(3)));
const formatCount = (count) => count.toLocaleString("en");

function formatSeconds(seconds) {
  const units = [["µs", 1e-6, 999.5], ["ms", 1e-3, 999.5], ["s", 1, 120], ["min", 60, 120], ["h", 3600, Infinity]];
  const [unit, size] = units.find(([, size, limit]) => Math.abs(seconds) / size < limit);
  return `${threeDigits(seconds / size)} ${unit}`;
}

function formatBytes(bytes) {
  const power = Math.min(Math.max(Math.floor(Math.log10(Math.abs(bytes) / 0.9995) / 3), 0), 4);
  return `${threeDigits(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
