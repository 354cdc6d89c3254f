# Two-shot arithmetic. Change `eval` and run it again: the answers are scored anew, not generated anew.
task: eval
model: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
input: {path: examples/eval/problems.csv}
prompt:
  template: "{{ question }}"
  few_shot: {path: examples/eval/worked.csv}
decoding: {max_new_tokens: 96}
eval:
  reference_column: answer
  group_column: steps
  extract: '-?\d[\d,]*(?:\.\d+)?'
  metrics: [numeric_match]
output: {path: out/arithmetic}
