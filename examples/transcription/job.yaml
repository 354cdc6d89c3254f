# Transcribes clips and scores them. Without `task` and `eval`, it only transcribes.
# The clips are synthetic speech, made with eSpeak NG. It needs the extras `audio` and `eval`.
task: eval
model: {name: openai/whisper-base}
input: {path: examples/transcription/clips.csv}
prompt: {audio_column: path}
decoding: {max_new_tokens: 40}
eval: {reference_column: said, metrics: [wer]}
output: {path: out/transcripts}
