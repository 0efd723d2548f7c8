name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  MODEL: HuggingFaceTB/SmolLM2-135M-Instruct:Q4_K_M

defaults:
  run:
    shell: bash

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15-intel, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Build
        run: |
          pip install 'cibuildwheel~=3.0'
          cibuildwheel --output-dir wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: wheelhouse/*.whl

      # Without the checkout's package, only the wheel's can be imported.
      - name: Install
        run: |
          rm -r jmodels_cli
          pip install wheelhouse/*.whl
          jmodels info
      - name: Verify
        run: |
          jmodels run "$MODEL" -p "What is the capital of France?" | grep Paris
          jmodels verify "$MODEL" --prompt-tokens 300 | tee verify.txt
          tail -n 1 verify.txt > "hash-${{ matrix.os }}.txt"
      - uses: actions/upload-artifact@v4
        with:
          name: hash-${{ matrix.os }}
          path: hash-*.txt

      - name: Try it from PowerShell
        if: runner.os == 'Windows'
        shell: pwsh
        run: |
          $PSNativeCommandUseErrorActionPreference = $true
          jmodels pack $env:MODEL
          $said = "What is the capital of France?", "/save 'my chat.json'" | jmodels chat $env:MODEL
          if (-not ($said -match "Paris" -and (Test-Path "my chat.json"))) { exit 1 }
          jmodels list
      - name: NEON against scalar
        if: runner.arch == 'ARM64'
        run: |
          for flag in --isa=auto --disable-neon; do
            jmodels bench "$MODEL" -p 128 -n 32 -r 3 "$flag"
            echo
          done | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Test
        if: runner.arch == 'ARM64'
        run: |
          pip install "$(echo wheelhouse/*.whl)[test]"
          pytest
      - name: Test on Windows
        if: runner.os == 'Windows'
        run: |
          pip install "$(echo wheelhouse/*.whl)[test]"
          pytest tests/native tests/architectures tests/released/test_logits.py --ignore tests/native/test_compilation.py

  same-bits:
    needs: wheel
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: hash-*
          merge-multiple: true
      - name: One hash on all five
        run: |
          grep identical hash-*.txt
          test "$(sort -u hash-*.txt | wc -l)" = 1
