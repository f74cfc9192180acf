from shf.cli.main import main

main(prog_name="shf")
