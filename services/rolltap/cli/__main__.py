from rolltap.cli.main import main

main()
