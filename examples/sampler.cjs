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
    new ort.Tensor(type, rows.flatMap((row) => names.map((name) => convert(cell(row, name)))), [rows.length, names.length]);

  const targets = about.targets.length;
  const shape = [rows.length, DRAWS, targets];
  const inputs = { features: columns("float64", about.features, number), noise: noise(shape) };
  if (about.categories.length) inputs.categories = columns("string", about.categories, (value) => String(value ?? ""));
  if (about.noisy_steps) inputs.step_noise = noise([about.noisy_steps, ...shape]);

  const { samples } = await session.run(inputs);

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
