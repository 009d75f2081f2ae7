# Set everything up and run the tests. Arguments go to pytest.
. (Join-Path $PSScriptRoot 'environment.ps1')
Install-Plugin dev
Push-Location -LiteralPath $root
# In one process: on Windows, several would take the focus from one another.
try { & $ownPython -m pytest @args } finally { Pop-Location }
exit $LASTEXITCODE
