from jaxvpc.cli import app

app(prog_name="jaxvpc")
