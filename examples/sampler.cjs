// Draw from an exported `sampler` graph in Node.js.
//
//   npm install --ignore-scripts onnxruntime-node
//   node sampler.cjs model.onnx conditions.json
//
// conditions.json is a list of rows, such as [{"age": 52, "region": "north"}], with null for a missing value.
// A yes/no column takes true or false, and a date takes seconds since 1970.

process.env.ORT_DISABLE_TELEMETRY = "1";
const fs = require("node:fs");
const ort = require("onnxruntime-node");

const DRAWS = 4000;

// onnxruntime-node does not expose a model's metadata. It is the file's last field, and ASCII JSON.
function readMetadata(file) {
  return JSON.parse(file.subarray(file.lastIndexOf('{"format": ')).toString());
}

function noise(shape) {
  const normal = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
  return new ort.Tensor("float32", Float32Array.from({ length: shape.reduce((a, b) => a * b) }, normal), shape);
}

// What the spellings of a category share: 2.0 is 2, and neither case nor spacing counts.
function key(text) {
  return text.normalize("NFKC").trim().replace(/\s+/g, " ").replace(/^(-?\d+)\.0+$/, "$1").toLowerCase();
}

// The graph matches text exactly, so each value is spelt as the model's own level.
function speller(levels) {
  const exact = new Set(levels);
  const loose = new Map([...levels].reverse().map((level) => [key(level), level]));
  return (value) => {
    const text = String(value ?? "").trim();
    return exact.has(text) ? text : (loose.get(key(text)) ?? text);
  };
}

async function main(modelPath, conditionsPath) {
  const file = fs.readFileSync(modelPath);
  const about = readMetadata(file);
  const session = await ort.InferenceSession.create(file);
  const rows = JSON.parse(fs.readFileSync(conditionsPath, "utf8"));

  const cell = (row, name) => {
    if (!(name in row)) throw new Error(`a row has no column ${name}`);
    return row[name];
  };
  const number = (value) => {
    if (typeof value === "string") throw new Error(`"${value}" is text, in a numeric column`);
    return Number(value ?? NaN);
  };
  const columns = (type, names, convert) =>
    new ort.Tensor(type, rows.flatMap((row) => names.map((name, at) => convert(cell(row, name), at))), [rows.length, names.length]);

  const targets = about.targets.length;
  const shape = [rows.length, DRAWS, targets];
  const inputs = { features: columns("float64", about.features, number), noise: noise(shape) };
  const spell = about.encoder.categorical.map((column) => speller(column.levels));
  if (spell.length) inputs.categories = columns("string", about.categories, (value, at) => spell[at](value));
  if (about.noisy_steps) inputs.step_noise = noise([about.noisy_steps, ...shape]);

  const { samples, unseen } = await session.run(inputs);
  unseen.data.forEach((flag, row) => flag && console.error(`warning: row ${row + 1} has a category not seen in training`));

  // One line a row: the 5%, 50% and 95% points of each target.
  rows.forEach((_, row) => {
    const points = about.targets.map((name, target) => {
      const draws = Float64Array.from({ length: DRAWS }, (_, draw) => samples.data[(row * DRAWS + draw) * targets + target]).sort();
      return [name, [0.05, 0.5, 0.95].map((level) => draws[Math.floor(level * DRAWS)])];
    });
    console.log(JSON.stringify(Object.fromEntries(points)));
  });
}

main(...process.argv.slice(2));
