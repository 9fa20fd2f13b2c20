from plait.integrations.vllm.measure.command import main

if __name__ == "__main__":  # The engines' processes import this again.
    raise SystemExit(main())
