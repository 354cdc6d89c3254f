# Labels the reviews that land in out/inbox. docs/guide-labelling.md walks through it.
task: label
model: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
input: {path: out/inbox, id_column: id}
prompt:
  template: |-
    Review: {{ text }}
    Is this review Positive or Negative? Reply with one word.
label:
  choices: [Positive, Negative]
  reference_column: known
  calibrate: prior
output: {path: out/reviews}
export:
  path: out/to_review.csv
  query: SELECT id, text, predicted_label, confidence FROM output WHERE confidence < 0.6
