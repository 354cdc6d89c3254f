# First of two jobs: a small model answers. Then run judge.yaml.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
input: {path: examples/judge/questions.txt}
prompt: {template: "Answer in one sentence: {{ text }}"}
decoding: {max_new_tokens: 48}
output: {path: out/answers}
