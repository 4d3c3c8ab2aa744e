from cupool.cli import main

main(prog_name="cupool")
