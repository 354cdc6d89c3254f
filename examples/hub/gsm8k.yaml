# GSM8K (OpenAI; MIT), five-shot.
task: eval
model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct}
input: {path: openai/gsm8k, subset: main, split: test}
prompt:
  template: "{{ question }}"
  few_shot: {path: openai/gsm8k, subset: main, split: train, count: 5}
decoding: {max_new_tokens: 320}
eval: {reference_column: answer, extract: '#### *(-?[\d,.]*\d)', metrics: [numeric_match]}
output: {path: out/gsm8k}
