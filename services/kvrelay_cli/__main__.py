from kvrelay_cli.main import main

main()
