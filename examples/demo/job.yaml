# From the repository's root: shardgen run examples/demo/job.yaml
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  assistant: HuggingFaceTB/SmolLM2-135M-Instruct
input:
  path: examples/demo/notes.jsonl
  id_column: id
prompt:
  template: "Write a short email subject line for this note.\n\n{{ note }}"
  answer_prefix: "Subject:"
decoding:
  max_new_tokens: 24
  stop: ["\n"]
engine:
  speculation: always  # to show it; the default, auto, drafts only when that is faster
output:
  path: out/demo
