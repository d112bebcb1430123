from llamakv.cli.main import main

main()
