<domain type="kvm">
  <name>guest</name>
  <uuid>5a1c0e52-7d0b-4c6e-9a55-000000000001</uuid>
  <metadata>
    <m:vf xmlns:m="urn:madtun:libvirt:1" name="vm" pkeys="0x8010,0x7fff" max_groups="7"/>
  </metadata>
  <seclabel type="static" model="dac"><label>+64055:+64055</label></seclabel>
</domain>
