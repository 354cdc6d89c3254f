# Labels pictures by their shape. Replace a picture and run it again: only that one is computed.
task: label
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct}
input: {path: examples/images/pictures.csv, id_column: id}
prompt:
  image_column: picture
  template: "Which shape is this: {{ choices | join(', ') }}? Answer with one word."
label:
  choices: [Circle, Square, Triangle]
  reference_column: shape
decoding: {stop: ["."]}
output: {path: out/images}
