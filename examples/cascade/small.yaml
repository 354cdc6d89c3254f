# A small model labels every review, and a larger one only those that it was unsure of:
#   shardgen run examples/cascade/small.yaml examples/cascade/large.yaml
task: label
model: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
input: {path: examples/cascade/reviews.csv, id_column: id}
prompt:
  template: |-
    Review: {{ text }}
    Is this review Positive or Negative? Reply with one word.
label:
  choices: [Positive, Negative]
  reference_column: known
  calibrate: prior
  target_precision: 0.7  # a small model and 40 references cannot show more
output: {path: out/cascade/small}
