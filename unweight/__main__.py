from unweight.cli import main

main(prog_name="unweight")
