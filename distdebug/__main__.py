from distdebug.cli import main

main()
