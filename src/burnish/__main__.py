from burnish.tools.cli.main import main

main()
