from feedline._cli import main

main(prog_name="feedline")
