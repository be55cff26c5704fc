from gemcut.cli import main

main()
