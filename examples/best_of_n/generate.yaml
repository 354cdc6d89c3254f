# Writes four answers to each question; judge.yaml then keeps the best:
#   shardgen run examples/best_of_n/generate.yaml examples/best_of_n/judge.yaml
model: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
input: {path: examples/best_of_n/questions.csv, id_column: id}
prompt: {template: "Answer in one sentence: {{ question }}"}
decoding: {n: 4, temperature: 0.8, max_new_tokens: 96}
output: {path: out/best_of_n/answers}
