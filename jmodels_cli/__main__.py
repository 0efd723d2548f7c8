from jmodels_cli.commands import main

main(prog_name="jmodels")
