from crossckpt.cli import main

main()
