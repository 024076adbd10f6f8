<?xml version="1.0"?>
<PhoronixTestSuite>
  <TestInformation>
    <Title>Sardonyx</Title>
    <AppVersion>0.1.0</AppVersion>
    <Description>Sardonyx compiles an ONNX model to machine code for the processor at hand. This profile counts how often it can run each of four vision models from the ONNX Model Zoo, on the inputs that come with them.</Description>
    <ResultScale>Inferences Per Minute</ResultScale>
    <Proportion>HIB</Proportion>
    <Executable>run-perf</Executable>
    <TimesToRun>3</TimesToRun>
  </TestInformation>
  <TestProfile>
    <Version>1.0.0</Version>
    <SupportedPlatforms>Linux</SupportedPlatforms>
    <SoftwareType>Utility</SoftwareType>
    <TestType>System</TestType>
    <License>Free</License>
    <Status>Unverified</Status>
    <EnvironmentSize>1500</EnvironmentSize>
    <InternalTags>SMP</InternalTags>
    <Maintainer>The Sardonyx project</Maintainer>
  </TestProfile>
  <TestSettings>
    <Default>
      <PostArguments>-t 120</PostArguments>
    </Default>
    <Option>
      <DisplayName>Model</DisplayName>
      <Identifier>model</Identifier>
      <Menu>
        <Entry>
          <Name>yolov4</Name>
          <Value>yolov4/yolov4.onnx</Value>
        </Entry>
        <Entry>
          <Name>fcn-resnet101-11</Name>
          <Value>fcn-resnet101-11/model.onnx</Value>
        </Entry>
        <Entry>
          <Name>shufflenet-v2-10</Name>
          <Value>model/test_shufflenetv2/model.onnx</Value>
        </Entry>
        <Entry>
          <Name>super-resolution-10</Name>
          <Value>super_resolution/super_resolution.onnx</Value>
        </Entry>
      </Menu>
    </Option>
    <Option>
      <DisplayName>Device</DisplayName>
      <Identifier>device</Identifier>
      <ArgumentPrefix>-e </ArgumentPrefix>
      <Menu>
        <Entry>
          <Name>CPU</Name>
          <Value>cpu</Value>
        </Entry>
      </Menu>
    </Option>
  </TestSettings>
</PhoronixTestSuite>
