from infopt.cli import main

main()
