from dass.cli import main

main()
