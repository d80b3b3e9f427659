<?xml version="1.0" encoding="UTF-8"?>
<!-- Large messages on Cyclone DDS, with no sysctl. Both halves are needed: big fragments cut the
     work per image, and quick acknowledgements repair an overflowed socket buffer at once. -->
<CycloneDDS xmlns="https://cdds.io/config">
  <Domain Id="any">
    <General>
      <MaxMessageSize>65500B</MaxMessageSize>
      <FragmentSize>62000B</FragmentSize>
    </General>
    <Internal>
      <HeartbeatInterval min="2ms" minsched="2ms">5ms</HeartbeatInterval>
      <NackDelay>2ms</NackDelay>
      <AckDelay>2ms</AckDelay>
      <!-- Takes what the kernel allows, up to this. -->
      <SocketReceiveBufferSize min="default" max="16MB"/>
    </Internal>
  </Domain>
</CycloneDDS>
