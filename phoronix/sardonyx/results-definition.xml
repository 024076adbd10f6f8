<?xml version="1.0"?>
<PhoronixTestSuite>
  <!-- A run lasts two minutes, so half its count is the rate for one. -->
  <ResultsParser>
    <OutputTemplate>Total inference requests: #_RESULT_#</OutputTemplate>
    <DivideResultBy>2</DivideResultBy>
    <ResultPrecision>0</ResultPrecision>
  </ResultsParser>
</PhoronixTestSuite>
