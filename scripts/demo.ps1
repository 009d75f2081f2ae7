# Set everything up and run the demo. Arguments go to `histo-transclip demo`.
. (Join-Path $PSScriptRoot 'environment.ps1')
Install-Plugin all
& (Join-Path $programs 'histo-transclip') demo @args
exit $LASTEXITCODE
