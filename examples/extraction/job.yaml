# Turns free text into a typed column, `parsed`.
model: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
input: {path: examples/extraction/orders.txt}
prompt:
  system: Extract the order as JSON with the keys item, quantity and city.
  template: "{{ text }}"
decoding:
  max_new_tokens: 80
  json_schema:
    type: object
    properties:
      item: {type: string, maxLength: 40}
      quantity: {type: integer, minimum: 1, maximum: 9999}
      city: {type: string, maxLength: 40}
    required: [item, quantity, city]
    additionalProperties: false
output: {path: out/orders}
