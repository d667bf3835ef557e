from wsimil.cli.main import main

main()
