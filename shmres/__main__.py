from shmres.cli import main

main(prog_name="shmres")
