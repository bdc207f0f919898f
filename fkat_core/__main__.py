from fkat_core._cli import main

raise SystemExit(main())
