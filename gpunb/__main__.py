from gpunb.app.cli import main

main(prog_name="gpunb")
