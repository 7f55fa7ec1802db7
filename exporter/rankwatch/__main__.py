from rankwatch.cli.app import main

main()
