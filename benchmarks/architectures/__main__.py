import typer

from benchmarks.architectures.published import published
from benchmarks.architectures.speed import CONFIGS, speed

app = typer.Typer(add_completion=False)
for kind in CONFIGS:
    app.command(kind)(speed)
app.command()(published)
app()
