"""A child that runs `mlx_lm.server` unchanged, for as long as its parent lives."""

from launcher.engine.children.spawn import end_with_stdin, shun_pytorch

if __name__ == "__main__":
    end_with_stdin()
    shun_pytorch()
    from mlx_lm.server import main

    main()
