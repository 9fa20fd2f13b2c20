from plait._cli import main

raise SystemExit(main())
