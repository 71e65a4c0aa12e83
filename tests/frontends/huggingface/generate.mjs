// Prints the tokens that Transformers.js generates: node generate.mjs MODULES FOLDER TASK PROMPT
import { createRequire } from "node:module";
import path from "node:path";

const [modules, folder, task, prompt] = process.argv.slice(2);
const hf = createRequire(path.resolve(modules, "client.js"))("@huggingface/transformers");
hf.env.allowRemoteModels = false;
hf.env.localModelPath = path.dirname(folder);

const name = path.basename(folder);
const tokenizer = await hf.AutoTokenizer.from_pretrained(name);
const model = await hf[task].from_pretrained(name, { dtype: "q8" });
const tokens = await model.generate({ ...tokenizer(prompt), max_new_tokens: 24, do_sample: false });
console.log(JSON.stringify(tokens.tolist()[0].map(Number)));
