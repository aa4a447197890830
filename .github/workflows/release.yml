# Builds a wheel and an archive of the binary for each platform. For a tag, it attaches them to a draft release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu, flags: "" }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu, flags: "" }
          - { runner: macos-15, target: aarch64-apple-darwin, flags: --features metal }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          rust-toolchain: "1.95"
          manylinux: "2_28"
          args: --release --locked --out dist ${{ matrix.flags }}
      - name: Install the wheel, and run a small model with it
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-index dist/*.whl
          "$RUNNER_TEMP/venv/bin/sconce" check tests/fixtures/qwen3 --device cpu
      - name: Pack the binary
        env:
          TARGET: ${{ matrix.target }}
        run: |
          mkdir -p archive
          cp "$RUNNER_TEMP/venv/bin/sconce" README.md LICENSE-APACHE LICENSE-MIT archive
          tar -czf "sconce-$TARGET.tar.gz" -C archive .
          cp dist/*.whl .
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: |
            sconce-*.whl
            sconce-*.tar.gz

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum sconce-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes sconce-* SHA256SUMS
