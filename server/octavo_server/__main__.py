from octavo_server.cli import main

main()
